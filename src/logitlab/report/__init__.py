"""The HTML reports, their plots, and the text and tables that they share with the terminal."""
