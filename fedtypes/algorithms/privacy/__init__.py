"""What a private process says of its noise, and the epsilon that follows."""
