package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

// openTerminal returns both ends of a new pseudo-terminal.
func openTerminal(t *testing.T) (keyboard, stdin *os.File) {
	keyboard = testenv.Must(os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0))
	t.Cleanup(func() { _ = keyboard.Close() })
	var locked, number uint32
	for request, argument := range map[uintptr]*uint32{syscall.TIOCSPTLCK: &locked, syscall.TIOCGPTN: &number} {
		_, _, errno := syscall.Syscall(syscall.SYS_IOCTL, keyboard.Fd(), request, uintptr(unsafe.Pointer(argument)))
		require.Zero(t, errno)
	}
	stdin = testenv.Must(os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0))
	t.Cleanup(func() { _ = stdin.Close() })
	return keyboard, stdin
}

// runOnTerminal runs a command, calls beforeAnswer while it prompts, and returns its output and exit code.
func (c cli) runOnTerminal(answer string, beforeAnswer func(), args ...string) (string, int) {
	keyboard, stdin := openTerminal(c.t)
	output, exitCode := testenv.NewLogs(c.t), make(chan int, 1)
	go func() { exitCode <- run(c.t.Context(), slices.Concat(args, c.common), stdin, output, output) }()
	output.WaitForText(c.t, "[y/N]")
	beforeAnswer()
	testenv.Must(fmt.Fprintln(keyboard, answer))
	code := testenv.Receive(c.t, exitCode)
	return output.String(), code
}

func TestAPromptCountsTheMessagesAndOnlyThoseChange(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		s, l := w.Consumer(bus.Listener{DeadLettersInTable: w.DB.Store == testenv.MySQL, Retry: retry.Policy{retry.Any().DeadLetter()}},
			func(context.Context, testharness.Tx, testharness.Event) error { return errors.New("failed") })
		c := on(t, w)
		w.Send("a", "b")
		w.WaitForDeadLetters(l.DeadLetters(), 2)
		_, code := c.runOnTerminal("n", func() {}, "dlq", "discard", "--all")
		assert.Equal(t, failed, code)
		w.WaitForDeadLetters(l.DeadLetters(), 2)
		output, code := c.runOnTerminal("y", func() {
			w.Send("late")
			w.WaitForDeadLetters(l.DeadLetters(), 3)
		}, "dlq", "discard", "--all")
		require.Zero(t, code, output)
		require.Contains(t, output, "discard 2 dead letters of")
		assert.Equal(t, "late", w.WaitForDeadLetters(l.DeadLetters(), 1)[0].ID)

		schedule := func() {
			require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				return s.Publish(ctx, tx, testharness.Event{}, bus.WithID("shared"), bus.WithDelay(time.Hour))
			}))
		}
		schedule()
		schedule()
		output, code = c.runOnTerminal("y", schedule, "scheduled", "cancel", "--id", "shared")
		require.Zero(t, code, output)
		assert.Contains(t, output, "cancel 2 scheduled messages of")
		assert.Equal(t, 1, w.DB.Rows("millbus_scheduled WHERE seq = 3")())

		schedule()
		fingerprint := decode[objects](c, 0, "scheduled", "list")[1]["fingerprint"].(string)
		c.run(0, "scheduled", "cancel", "--fingerprint", fingerprint)
		c.run(failed, "scheduled", "cancel", "--fingerprint", fingerprint)
		assert.Equal(t, 3, w.DB.Number("SELECT SUM(seq) FROM millbus_scheduled"))
		c.run(0, "dlq", "discard", "--fingerprint", decode[objects](c, 0, "dlq", "list")[0]["fingerprint"].(string))
	}, testenv.Engines...)
}
