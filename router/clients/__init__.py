"""The blocking and the asyncio client. Programs import them from `moesaic.router.client`."""
