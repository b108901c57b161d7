"""What the stages need to know about a kind of task, and the first kind: control from vectors."""
