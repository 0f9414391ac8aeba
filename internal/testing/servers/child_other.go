//go:build !linux

package servers

import "syscall"

// ChildAttributes are the defaults: only Linux can make a process end with its parent.
func ChildAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{} }
