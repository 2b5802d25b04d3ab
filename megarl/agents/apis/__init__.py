"""The endpoint's three HTTP APIs. Each parses a body into an `ApiRequest`, and formats an `ApiReply`."""
