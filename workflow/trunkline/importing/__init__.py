"""Reading the logs and tables that other tools wrote."""
