// Package soak holds the chaos soak: senders and receivers run as processes, while a seeded schedule kills
// and freezes them, restarts their servers, promotes database replicas and cuts their connections.
package soak
