package text

import (
	"net"
	"net/url"
	"strings"
)

// HasUnescapedUserinfo reports whether a slash, "?" or "#" in a password has pushed the login into the host or
// the path, where errors would repeat it.
func HasUnescapedUserinfo(u *url.URL) bool {
	return strings.Contains(u.EscapedPath()+u.Fragment, "@") || u.Path == "" && strings.Contains(u.RawQuery, "@")
}

// IsLoopback reports whether a host, with or without a port, names this machine and no other.
func IsLoopback(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	return strings.EqualFold(name, "localhost") || net.ParseIP(name).IsLoopback()
}
