package transform

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/millbus/millbus/contracts"
)

const (
	headerKeyID = "encryption-key-id"
	keyBytes    = 32
	saltBytes   = 32
)

// Encryption encrypts bodies with AES-256-GCM. It also authenticates a message's id, type and tenant. Headers stay readable.
type Encryption struct{ Keys Keys }

// Keys supplies secret keys of 32 bytes. It is called for each message, so one that asks a key service should cache. Any error
// but [ErrUnknownKey] counts as an outage of that service.
type Keys interface {
	// GetCurrentKey returns the key for a new message, which may depend on a header such as the tenant.
	GetCurrentKey(ctx context.Context, headers contracts.Headers) (id string, key []byte, err error)
	// GetKey returns any key that a stored message may have. id comes from the message.
	GetKey(ctx context.Context, id string) ([]byte, error)
}

// ErrUnknownKey is for [Keys.GetKey]. The retry rules apply to the message, since the key may be on its way to this replica.
var ErrUnknownKey = errors.New("no key has this id")

// StaticKeys are keys that the program has in memory. Printing them shows only the current id.
type StaticKeys struct {
	CurrentID string
	ByID      map[string][]byte
}

// Format keeps the keys out of logs.
func (k StaticKeys) Format(state fmt.State, _ rune) {
	fmt.Fprintf(state, "StaticKeys{%q}", k.CurrentID)
}

// MarshalJSON does the same for structured logs.
func (k StaticKeys) MarshalJSON() ([]byte, error) { return json.Marshal(fmt.Sprint(k)) }

// GetCurrentKey implements [Keys].
func (k StaticKeys) GetCurrentKey(ctx context.Context, _ contracts.Headers) (string, []byte, error) {
	key, err := k.GetKey(ctx, k.CurrentID)
	return k.CurrentID, key, err
}

// GetKey implements [Keys].
func (k StaticKeys) GetKey(_ context.Context, id string) ([]byte, error) {
	key, exists := k.ByID[id]
	if !exists {
		return nil, ErrUnknownKey
	}
	return key, nil
}

func (t Encryption) validate() (err error) {
	if t.Keys == nil {
		return errNoKeys
	}
	keys, _ := t.Keys.(StaticKeys)
	if _, exists := keys.ByID[keys.CurrentID]; !exists && keys.CurrentID != "" {
		return fmt.Errorf("StaticKeys.ByID lacks the CurrentID %q", keys.CurrentID)
	}
	for id, key := range keys.ByID {
		err = errors.Join(err, validateKey(id, key))
	}
	return err
}

func validateKey(id string, key []byte) error {
	if len(key) != keyBytes {
		return fmt.Errorf("key %.255q is %d bytes, and must be %d", id, len(key), keyBytes)
	}
	return nil
}

// Encoding implements [Transform].
func (Encryption) Encoding() string { return "aes256gcm" }

// Encode implements [Transform]. The result is a random salt, and then the ciphertext.
func (t Encryption) Encode(ctx context.Context, e contracts.Envelope) ([]byte, error) {
	if t.Keys == nil {
		return nil, errNoKeys
	}
	id, key, err := t.Keys.GetCurrentKey(ctx, e.Headers)
	if err != nil {
		return nil, wrapKeyError(id, err)
	}
	salt := make([]byte, saltBytes)
	_, _ = rand.Read(salt) // it never fails
	aead, err := deriveCipher(id, key, salt)
	if err != nil {
		return nil, err
	}
	e.Headers[headerKeyID] = id
	return aead.Seal(salt, make([]byte, aead.NonceSize()), e.Body, buildAssociatedData(e)), nil
}

// Decode implements [Transform].
func (t Encryption) Decode(ctx context.Context, e contracts.Envelope, _ int) ([]byte, error) {
	id, hasID := e.Headers[headerKeyID]
	switch {
	case t.Keys == nil:
		return nil, errNoKeys
	case !hasID || len(e.Body) < saltBytes:
		return nil, errors.New("the message lacks its " + headerKeyID + " header or its salt")
	}
	key, err := t.Keys.GetKey(ctx, id)
	if err != nil {
		return nil, contracts.Retryable(wrapKeyError(id, err))
	}
	aead, err := deriveCipher(id, key, e.Body[:saltBytes])
	if err != nil {
		return nil, err
	}
	body, err := aead.Open(nil, make([]byte, aead.NonceSize()), e.Body[saltBytes:], buildAssociatedData(e))
	if err != nil {
		return nil, fmt.Errorf("key %.255q is not the sender's, or the message's body, id, type or tenant was changed", id)
	}
	return body, nil
}

var errNoKeys = errors.New("Encryption.Keys is nil")

func wrapKeyError(id string, err error) error {
	if errors.Is(err, ErrUnknownKey) {
		return fmt.Errorf("key %.255q: %w", id, err)
	}
	return fmt.Errorf("%w: %w", ErrUnavailable, err)
}

// deriveCipher gives each message a key of its own, since random nonces would limit one key to 2^32 messages.
func deriveCipher(id string, key, salt []byte) (cipher.AEAD, error) {
	if err := validateKey(id, key); err != nil {
		return nil, err
	}
	derived, err := hkdf.Key(sha256.New, key, salt, "millbus aes256gcm", keyBytes)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(derived)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCM(block)
}

func buildAssociatedData(e contracts.Envelope) (data []byte) {
	for _, field := range [...]string{e.ID, e.Type(), e.Tenant()} {
		data = append(binary.BigEndian.AppendUint32(data, uint32(len(field))), field...)
	}
	return data
}
