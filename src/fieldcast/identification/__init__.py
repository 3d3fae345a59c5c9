"""Box-Jenkins identification of a model of the STARIMA family."""
