"""The stages that need no reference: two sets of requests to one server, whose answers must agree."""
