package main

import (
	"encoding/binary"
	"errors"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	transportALPN = "transport.l5d.io/v1"
	preface       = transportALPN + "\r\n\r\n"
)

// header is the transport header, which the bindings do not define. Protocol is HTTP's major
// version, and also the number of its field; it is 0 for an opaque connection.
type header struct {
	Port     int `json:"port"`
	Protocol int `json:"protocol"`
}

func (h header) write(to io.Writer) error {
	body := protowire.AppendVarint(protowire.AppendTag(nil, 1, protowire.VarintType), uint64(h.Port))
	if h.Protocol != 0 {
		kind := protowire.AppendBytes(protowire.AppendTag(nil, protowire.Number(h.Protocol), protowire.BytesType), nil)
		body = protowire.AppendBytes(protowire.AppendTag(body, 3, protowire.BytesType), kind)
	}
	_, err := to.Write(append(binary.BigEndian.AppendUint32([]byte(preface), uint32(len(body))), body...))
	return err
}

func readHeader(from io.Reader) (h header, err error) {
	start := make([]byte, len(preface)+4)
	if _, err := io.ReadFull(from, start); err != nil {
		return h, err
	}
	length := binary.BigEndian.Uint32(start[len(preface):])
	if string(start[:len(preface)]) != preface || length > 1024 {
		return h, errors.New("not a transport header")
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(from, body); err != nil {
		return h, err
	}
	for len(body) > 0 {
		number, _, size := protowire.ConsumeField(body)
		if size < 0 {
			return h, protowire.ParseError(size)
		}
		value := body[protowire.SizeTag(number):size]
		body = body[size:]
		switch number {
		case 1:
			port, _ := protowire.ConsumeVarint(value)
			h.Port = int(port)
		case 3:
			kind, _ := protowire.ConsumeBytes(value)
			protocol, _, _ := protowire.ConsumeTag(kind)
			h.Protocol = int(protocol)
		}
	}
	return h, nil
}
