"""The exception for invalid input, shared by logitlab and its saved models."""


class UserError(ValueError):
    """Invalid input. The message gives the cause and the remedy, and is shown with no traceback."""
