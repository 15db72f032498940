"""Reading and writing Trunkline's own tables, and splitting delimited text into rows."""
