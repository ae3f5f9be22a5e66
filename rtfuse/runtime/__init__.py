"""Threads, thread budgets, memory, JIT compilation and native libraries."""
