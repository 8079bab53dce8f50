package main

import (
	"encoding/json"
	"fmt"

	discovery "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// configuration is one version of everything, in the form that each of the two caches takes.
type configuration struct {
	version   string
	snapshot  *cache.Snapshot
	enveloped []*discovery.Resource
}

// parseConfiguration reads {version, resources}, each resource being an Any in proto-JSON.
// Snapshot.Consistent is not called: it does not look inside API listeners.
func parseConfiguration(text json.RawMessage) (*configuration, error) {
	var input struct {
		Version   string
		Resources []json.RawMessage
	}
	if err := json.Unmarshal(text, &input); err != nil {
		return nil, err
	}
	result := &configuration{version: input.Version}
	// A type with no resources still needs the version, or its emptiness would not be sent.
	byType := map[resource.Type][]types.ResourceWithTTL{
		resource.ListenerType:        nil,
		resource.RouteType:           nil,
		resource.ScopedRouteType:     nil,
		resource.ClusterType:         nil,
		resource.EndpointType:        nil,
		resource.SecretType:          nil,
		resource.RuntimeType:         nil,
		resource.ExtensionConfigType: nil,
	}
	for i, entry := range input.Resources {
		envelope, message, err := parseResource(entry)
		if err != nil {
			return nil, fmt.Errorf("resources[%d]: %w", i, err)
		}
		result.enveloped = append(result.enveloped, envelope)
		item := types.ResourceWithTTL{Resource: message}
		if envelope.Ttl != nil {
			item.TTL = new(envelope.Ttl.AsDuration())
		}
		if typeURL := envelope.Resource.TypeUrl; typeURL != lbEndpointType {
			byType[typeURL] = append(byType[typeURL], item)
		}
	}
	var err error
	result.snapshot, err = cache.NewSnapshotWithTTLs(input.Version, byType)
	return result, err
}

// parseResource reads a resource that may be in a discovery Resource, with a name, aliases or a TTL.
func parseResource(text json.RawMessage) (*discovery.Resource, proto.Message, error) {
	packed := new(anypb.Any)
	if err := protojson.Unmarshal(text, packed); err != nil {
		return nil, nil, err
	}
	envelope := new(discovery.Resource)
	if packed.UnmarshalTo(envelope) != nil {
		envelope.Resource = packed
	}
	message, err := envelope.Resource.UnmarshalNew()
	if envelope.Name == "" {
		envelope.Name = cache.GetResourceName(message)
	}
	return envelope, message, err
}

// encodeResponse turns a DiscoveryResponse in proto-JSON into the content of a binary resource file.
func encodeResponse(text json.RawMessage) (any, error) {
	response := new(discovery.DiscoveryResponse)
	if err := protojson.Unmarshal(text, response); err != nil {
		return nil, err
	}
	return proto.Marshal(response)
}
