package sqldb

import (
	"database/sql/driver"
	"errors"
	"io"
	"net"
)

// IsConnectionError reports whether err says that a connection could not be made, or was lost.
func IsConnectionError(err error) bool {
	_, isNetworkError := errors.AsType[*net.OpError](err)
	return isNetworkError || errors.Is(err, driver.ErrBadConn) || errors.Is(err, io.ErrUnexpectedEOF)
}
