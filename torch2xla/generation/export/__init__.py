"""`export_generate`: the steps that `wrap` compiles, in a loop that runs without Python."""
