"""The gateway's side of the protocol in `despina.protocol.calls`."""
