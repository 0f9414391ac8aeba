package rabbitmq

import (
	"bytes"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBacklogSpillsBodiesOverTheBudget(t *testing.T) {
	const messageCount, bodyBytes = 80, 1 << 20
	directory := t.TempDir()
	for temporaryDirectory, expectedMemoryBytes := range map[string]int{
		directory:                           backlogMemoryBytes,
		filepath.Join(directory, "missing"): messageCount * bodyBytes,
	} {
		t.Setenv("TMPDIR", temporaryDirectory)
		b := &backlog{log: slog.New(slog.DiscardHandler)}
		for i := range messageCount {
			b.push(amqp.Delivery{Body: bytes.Repeat([]byte{byte(i)}, bodyBytes)}, 0)
		}
		assert.Equal(t, expectedMemoryBytes, b.memoryBytes)
		for i := range messageCount - 1 {
			d, err := b.pop()
			require.NoError(t, err)
			require.Equal(t, bodyBytes, bytes.Count(d.Body, []byte{byte(i)}))
		}
		b.close()
		assert.Nil(t, b.lastFile)
	}
	files, err := os.ReadDir(directory)
	require.NoError(t, err)
	assert.Empty(t, files)
}
