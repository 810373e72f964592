"""What is to be computed: pictures, their steps, and the passes that simplify them."""
