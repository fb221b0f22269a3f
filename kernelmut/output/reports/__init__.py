"""Write results as an HTML page, and in the formats that CI systems read."""
