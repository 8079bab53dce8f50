package main

import (
	"encoding/json"
	"fmt"

	discovery "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/anypb"
)

// parseSnapshot reads {version, resources}, each resource being an Any in proto-JSON.
// Snapshot.Consistent is not called: it does not look inside API listeners.
func parseSnapshot(text json.RawMessage) (*cache.Snapshot, error) {
	var input struct {
		Version   string
		Resources []json.RawMessage
	}
	if err := json.Unmarshal(text, &input); err != nil {
		return nil, err
	}
	// A type with no resources still needs the version, or its emptiness would not be sent.
	byType := map[resource.Type][]types.ResourceWithTTL{
		resource.ListenerType: nil,
		resource.RouteType:    nil,
		resource.ClusterType:  nil,
		resource.EndpointType: nil,
	}
	for i, entry := range input.Resources {
		typeURL, item, err := parseResource(entry)
		if err != nil {
			return nil, fmt.Errorf("resources[%d]: %w", i, err)
		}
		byType[typeURL] = append(byType[typeURL], item)
	}
	return cache.NewSnapshotWithTTLs(input.Version, byType)
}

// parseResource takes a TTL from the discovery Resource that may be wrapped around the resource.
func parseResource(text json.RawMessage) (typeURL string, item types.ResourceWithTTL, err error) {
	packed := new(anypb.Any)
	if err = protojson.Unmarshal(text, packed); err != nil {
		return "", item, err
	}
	var wrapper discovery.Resource
	if packed.UnmarshalTo(&wrapper) == nil {
		packed = wrapper.Resource
		if wrapper.Ttl != nil {
			item.TTL = new(wrapper.Ttl.AsDuration())
		}
	}
	item.Resource, err = packed.UnmarshalNew()
	return packed.GetTypeUrl(), item, err
}
