"""What is stored: the ledger, and the states, branches and events in it."""
