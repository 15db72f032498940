"""Reading and writing tables and logs, both Trunkline's and other tools'."""
