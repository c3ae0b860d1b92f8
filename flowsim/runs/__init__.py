"""What all experiments share: the record of a run, its identity, and executing a job."""
