// Package faults holds the tests that break real processes, servers and connections. docs/failures.md
// says what each of them shows.
package faults
