package contracts

import (
	"mime"
	"strings"
)

const jsonFormat = "json"

// parseFormat returns a media type's subtype, with one spelling for each format. Producers write
// "application/x-protobuf", "binary/protobuf" and "application/vnd.google.protobuf; proto=Order" for one.
// A suffix is kept: "application/jose+json" is not plain JSON.
func parseFormat(contentType string) string {
	mediaType, _, _ := strings.Cut(contentType, ";")
	format := strings.ToLower(strings.TrimSpace(mediaType[strings.LastIndexByte(mediaType, '/')+1:]))
	for _, prefix := range [...]string{"x-", "vnd.", "google.", "google-", "apache."} {
		format = strings.TrimPrefix(format, prefix)
	}
	switch format {
	case "proto":
		return "protobuf"
	case "protobuf+json":
		return jsonFormat
	}
	return format
}

// isGenericFormat reports whether format is a client library's default, which says nothing about the body.
func isGenericFormat(format string) bool {
	return format == "" || format == "plain" || format == "octet-stream"
}

// parseCharset returns the charset parameter, or "" if it is absent or the parameters are malformed.
func parseCharset(contentType string) string {
	if !strings.Contains(contentType, ";") {
		return "" // avoids an allocation
	}
	_, parameters, _ := mime.ParseMediaType(contentType)
	return parameters["charset"]
}
