"""Membership and restarts as a state machine: messages and the time go in, actions come out."""
