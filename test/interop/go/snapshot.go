package main

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/anypb"
)

// parseSnapshot reads {version, resources: [{resource, ttlMs}]}, each resource being an Any in
// proto-JSON. Snapshot.Consistent is not called: it does not look inside API listeners.
func parseSnapshot(text json.RawMessage) (*cache.Snapshot, error) {
	var input struct {
		Version   string
		Resources []struct {
			Resource json.RawMessage
			TTLMs    int64
		}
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
		var packed anypb.Any
		if err := protojson.Unmarshal(entry.Resource, &packed); err != nil {
			return nil, fmt.Errorf("resources[%d]: %w", i, err)
		}
		message, err := packed.UnmarshalNew()
		if err != nil {
			return nil, fmt.Errorf("resources[%d]: %w", i, err)
		}
		item := types.ResourceWithTTL{Resource: message}
		if entry.TTLMs > 0 {
			ttl := time.Duration(entry.TTLMs) * time.Millisecond
			item.TTL = &ttl
		}
		byType[packed.TypeUrl] = append(byType[packed.TypeUrl], item)
	}
	return cache.NewSnapshotWithTTLs(input.Version, byType)
}
