"""How a program saves its state and resumes."""
