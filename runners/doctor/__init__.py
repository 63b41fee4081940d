"""`vlm doctor`: is this machine set up, right and fast?"""
