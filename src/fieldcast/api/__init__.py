"""The public functions and classes. They validate options and delegate to the packages below."""
