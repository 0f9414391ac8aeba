package servers

import "syscall"

// ChildAttributes make a process end with its parent, so that a test which panics leaves none behind.
func ChildAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
