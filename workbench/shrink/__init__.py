"""`tiny`: a small random model with the architecture of a large one."""
