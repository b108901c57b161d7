"""`rlpipe connect`: the champion against a plant's OPC UA server."""
