"""Users' code in processes that can be killed, and that end with this one."""
