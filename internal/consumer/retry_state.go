package consumer

import (
	"encoding/json"
	"time"

	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/retry"
)

// retryState is what a message keeps between attempts, besides the counts that have a column in the inbox.
type retryState struct {
	retry.Budget
	TrialFailures int          `json:"trial_failures,omitempty"`
	FirstTrialAt  time.Time    `json:"first_trial_at,omitzero"`
	KeyWait       flow.KeyWait `json:"key_wait,omitzero"`
	// SagaParkedAt is when the message was first found to precede its saga instance.
	SagaParkedAt time.Time `json:"saga_parked_at,omitzero"`
	SagaPosition int64     `json:"saga_position,omitempty"`
}

func decodeRetryState(encoded string) (state retryState) {
	if encoded != "" {
		_ = json.Unmarshal([]byte(encoded), &state) // a damaged state only gives the message its retries again
	}
	return state
}

func (s retryState) encode() string {
	encoded, _ := json.Marshal(s) // its fields cannot fail
	if string(encoded) == "{}" {
		return ""
	}
	return string(encoded)
}
