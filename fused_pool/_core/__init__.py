"""What a call is: its bags, mode and table, the forms that it comes in, and its checks."""
