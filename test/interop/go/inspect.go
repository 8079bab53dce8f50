package main

import (
	"encoding/json"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// inspect gives a message from the client as proto-JSON, with what the official types hold against
// it: fields that they do not know, at any depth and inside any Any, and broken validation rules.
func inspect(message interface {
	proto.Message
	ValidateAll() error
}) object {
	problems := []string{}
	note := func(err error) {
		if err != nil {
			problems = append(problems, err.Error())
		}
	}
	note(message.ValidateAll())
	note(protorange.Range(message.ProtoReflect(), func(path protopath.Values) error {
		if nested, ok := path.Index(-1).Value.Interface().(protoreflect.Message); ok && len(nested.GetUnknown()) > 0 {
			note(fmt.Errorf("%v has unknown fields", path.Path))
		}
		return nil
	}))
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(message)
	if note(err); err != nil {
		text = []byte("null")
	}
	return object{"message": json.RawMessage(text), "problems": problems}
}
