"""Other tools' messages to our requests and back, with no HTTP, so that the server and batch files share them."""
