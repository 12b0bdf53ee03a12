"""The engine for cases in the SafeActBench format."""
