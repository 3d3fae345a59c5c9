"""The text and JSON that the commands print. Commands import these modules lazily, since they load pandas."""
