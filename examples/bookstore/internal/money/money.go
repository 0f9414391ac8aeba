// Package money is decimal amounts that keep their scale.
package money

import (
	"database/sql/driver"
	"encoding/json"
	"errors"

	"github.com/shopspring/decimal"
)

// Amount is stored as text, which every database keeps exactly.
type Amount struct{ decimal.Decimal }

// ErrBadPrice is returned by [ParsePrice].
var ErrBadPrice = errors.New("a price must be a number above 0 and below 1,000,000,000, with at most 4 decimal places")

// ParsePrice reads a price from JSON.
func ParsePrice(number json.Number) (Amount, error) {
	const maxLength = 40 // bounds the digits and the exponent, so that arithmetic stays cheap
	if len(number) > maxLength {
		return Amount{}, ErrBadPrice
	}
	price, err := decimal.NewFromString(number.String())
	if err != nil || price.Exponent() < -maxLength || price.Exponent() > maxLength ||
		!price.IsPositive() || price.Cmp(decimal.New(1, 9)) >= 0 || !price.Equal(price.Round(4)) {
		return Amount{}, ErrBadPrice
	}
	return Amount{price}, nil
}

// PlusTimes returns a + n × price.
func (a Amount) PlusTimes(n int, price Amount) Amount {
	return Amount{a.Add(price.Mul(decimal.NewFromInt(int64(n))))}
}

// Number returns the amount for JSON, with two to four decimal places.
func (a Amount) Number() json.Number {
	return json.Number(a.StringFixed(min(max(-a.Exponent(), 2), 4)))
}

// Value implements [driver.Valuer].
func (a Amount) Value() (driver.Value, error) { return a.Number().String(), nil }
