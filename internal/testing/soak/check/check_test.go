package check_test

import (
	"database/sql"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/soak/check"
	"github.com/millbus/millbus/internal/testing/testenv"
)

func TestEachKindOfFaultIsFound(t *testing.T) {
	db := testenv.NewDatabase(t, testenv.SQLite)
	db.MustExec(`
		CREATE TABLE sent (k); CREATE TABLE effects (seq INTEGER PRIMARY KEY, k, id); CREATE TABLE echoes (k, id);
		INSERT INTO sent VALUES ('good'), ('dead'), ('lost'), ('twice'), ('silent'), ('other id');
		INSERT INTO effects (k, id) VALUES ('good', '1'), ('twice', '2'), ('twice', '3'), ('phantom', '4'), ('silent', '5'), ('other id', '6');
		INSERT INTO echoes VALUES ('good', '1'), ('phantom', '4'), ('other id', '7'), ('uncaused', '8');
		INSERT INTO sent VALUES ('@a@1'), ('@a@2'), ('@b@1');
		INSERT INTO effects (k, id) VALUES ('@a@2', ''), ('@b@1', ''), ('@a@1', '');
		INSERT INTO echoes VALUES ('@a@1', ''), ('@a@2', ''), ('@b@1', '')`)
	report, err := check.Compare(db.DB.DB, [][]byte{[]byte(`{"key": "dead"}`)}, nil, check.Unreplicated{})
	require.NoError(t, err)
	assert.Equal(t, []string{"lost"}, report.Lost)
	assert.Equal(t, []string{"twice"}, report.Twice)
	assert.Equal(t, []string{"phantom"}, report.Phantom)
	assert.ElementsMatch(t, []string{"silent", "other id", "uncaused"}, report.BadEchoes)
	assert.Equal(t, []string{"@a@1"}, report.Late)
	assert.ErrorContains(t, report.Err(), "1 lost")
}

func createDatabase(t *testing.T, inserts string) *sql.DB {
	db := testenv.NewDatabase(t, testenv.SQLite)
	db.MustExec(`CREATE TABLE sent (k); CREATE TABLE effects (seq INTEGER PRIMARY KEY, k, id); CREATE TABLE echoes (k, id);
		CREATE TABLE millbus_inbox (message_id, headers, body); CREATE TABLE millbus_outbox (message_id, headers, body);` + inserts)
	return db.DB.DB
}

func TestOnlyWhatTheReplicaNeverReceivedIsExplained(t *testing.T) {
	const replicated = `
		INSERT INTO sent VALUES ('acked'), ('parked late'), ('parked early'), ('in the outbox'), ('in the broker'), ('twice'),
			('echo acked'), ('echo missing'), ('echo twice'), ('@a@1'), ('@a@2'), ('@b@1'), ('@b@2'), ('@c@1');
		INSERT INTO effects (k, id) VALUES ('echo acked', 'e1'), ('echo missing', 'e2');`
	replica := createDatabase(t, replicated+`
		INSERT INTO millbus_inbox VALUES ('', '', '{"key": "parked early"}');
		INSERT INTO millbus_outbox VALUES ('', '', '{"key": "in the outbox"}'), ('', '', '{"key": "@a@1"}')`)
	oldPrimary := createDatabase(t, replicated+`
		INSERT INTO sent VALUES ('undone'), ('undone@c@1');
		INSERT INTO effects (k, id) VALUES ('acked', 'u1'), ('parked early', 'u2'), ('in the outbox', 'u3'), ('twice', 'u4'), ('echo twice', 'u5'), ('@a@1', 'u6');
		INSERT INTO echoes VALUES ('echo acked', 'e1');
		INSERT INTO millbus_inbox VALUES ('', '', '{"key": "parked late"}')`)
	final := createDatabase(t, replicated+`
		INSERT INTO effects (k, id) VALUES ('undone', '1'), ('rolled back', '2'), ('twice', '3'), ('twice', '4'), ('echo twice', '5'),
			('@a@2', '6'), ('@a@1', '7'), ('@b@2', '8'), ('@b@1', '9'), ('undone@c@1', '10'), ('@c@1', '11');
		INSERT INTO echoes SELECT k, id FROM effects WHERE id NOT LIKE 'e%';
		INSERT INTO echoes VALUES ('acked', 'u1'), ('echo twice', 'u5'), ('echo twice', 'u5'), ('uncaused', 'x')`)

	var unreplicated check.Unreplicated
	replicaState := testenv.Must(check.TakeSnapshot(replica))
	require.Zero(t, unreplicated.Add(replicaState, replicaState))
	require.Positive(t, unreplicated.Add(testenv.Must(check.TakeSnapshot(oldPrimary)), replicaState))
	report, err := check.Compare(final, nil, nil, unreplicated)
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"parked early", "in the outbox", "in the broker"}, report.Lost)
	assert.Equal(t, []string{"twice"}, report.Twice)
	assert.Equal(t, []string{"rolled back"}, report.Phantom)
	assert.Equal(t, []string{"@b@1"}, report.Late)
	assert.Equal(t, []string{"echo missing", "echo twice", "uncaused"}, report.BadEchoes)
	assert.Equal(t, "{Lost:2 Phantom:2 Late:1 LostEchoes:1 PhantomEchoes:2}", fmt.Sprintf("%+v", report.Explained))
}
