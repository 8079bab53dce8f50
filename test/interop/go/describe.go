package main

import (
	"encoding/json"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// runDescribe answers a list of full names with the descriptor of each message or enum.
// A name that is not linked into this program is left out.
func runDescribe([]string) error {
	return serveCommands(map[string]handler{
		"describe": func(args json.RawMessage) (any, error) {
			var names []protoreflect.FullName
			if err := json.Unmarshal(args, &names); err != nil {
				return nil, err
			}
			found := object{}
			for _, name := range names {
				descriptor, _ := protoregistry.GlobalFiles.FindDescriptorByName(name)
				switch descriptor := descriptor.(type) {
				case protoreflect.MessageDescriptor:
					found[string(name)] = object{"fields": describeFields(descriptor.Fields())}
				case protoreflect.EnumDescriptor:
					found[string(name)] = object{"values": describeValues(descriptor.Values())}
				}
			}
			return found, nil
		},
	})
}

func describeFields(fields protoreflect.FieldDescriptors) object {
	described := object{}
	for i := range fields.Len() {
		field := fields.Get(i)
		entry := object{"number": field.Number(), "type": typeName(field), "cardinality": "single"}
		switch {
		case field.IsMap():
			entry["cardinality"] = "map<" + typeName(field.MapKey()) + ">"
			entry["type"] = typeName(field.MapValue())
		case field.IsList():
			entry["cardinality"] = "repeated"
		case field.HasOptionalKeyword():
			entry["cardinality"] = "optional"
		case field.ContainingOneof() != nil:
			entry["oneof"] = field.ContainingOneof().Name()
		}
		described[string(field.Name())] = entry
	}
	return described
}

func describeValues(values protoreflect.EnumValueDescriptors) object {
	described := object{}
	for i := range values.Len() {
		described[string(values.Get(i).Name())] = values.Get(i).Number()
	}
	return described
}

func typeName(field protoreflect.FieldDescriptor) string {
	switch {
	case field.Message() != nil:
		return string(field.Message().FullName())
	case field.Enum() != nil:
		return string(field.Enum().FullName())
	}
	return field.Kind().String()
}
