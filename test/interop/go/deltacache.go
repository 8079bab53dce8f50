package main

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	discovery "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
)

const lbEndpointType = resource.APITypePrefix + "envoy.config.endpoint.v3.LbEndpoint"

// deltaCache answers Delta watches of the given types with what the snapshot cache lacks: aliases,
// glob collections and TTLs. Every other watch goes to the snapshot cache.
type deltaCache struct {
	cache.Cache
	types []string

	mutex     sync.Mutex
	version   string
	resources []*discovery.Resource
	watches   map[*deltaWatch]struct{}
}

type deltaWatch struct {
	request      *cache.DeltaRequest
	subscription cache.Subscription
	responses    chan cache.DeltaResponse
}

func newDeltaCache(rest cache.Cache, types []string) *deltaCache {
	return &deltaCache{Cache: rest, types: types, watches: map[*deltaWatch]struct{}{}}
}

func (c *deltaCache) set(version string, resources []*discovery.Resource) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for _, item := range resources {
		digest := sha256.Sum256(fmt.Append(nil, item.Aliases, item.Ttl.AsDuration(), item.Resource.Value))
		item.Version = fmt.Sprintf("%x", digest[:8])
	}
	c.version, c.resources = version, resources
	maps.DeleteFunc(c.watches, func(watch *deltaWatch, _ struct{}) bool { return c.respond(watch, nil) })
}

func (c *deltaCache) CreateDeltaWatch(request *cache.DeltaRequest, subscription cache.Subscription, responses chan cache.DeltaResponse) (func(), error) {
	if !slices.Contains(c.types, request.TypeUrl) {
		return c.Cache.CreateDeltaWatch(request, subscription, responses)
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	watch := &deltaWatch{request, subscription, responses}
	if !c.respond(watch, request.ResourceNamesSubscribe) {
		c.watches[watch] = struct{}{}
	}
	return func() {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		delete(c.watches, watch)
	}, nil
}

// respond sends what has changed and what the client has just asked for, if there is any.
func (c *deltaCache) respond(watch *deltaWatch, asked []string) bool {
	typeURL := watch.request.TypeUrl
	response := &discovery.DeltaDiscoveryResponse{TypeUrl: typeURL, SystemVersionInfo: c.version}
	subscribed := slices.Collect(maps.Keys(watch.subscription.SubscribedResources()))
	held := watch.subscription.ReturnedResources()
	versions, exists, answered := map[string]string{}, map[string]bool{}, map[string]bool{}
	for _, item := range c.resources {
		if item.Resource.TypeUrl != typeURL {
			continue
		}
		exists[item.Name] = true
		collection, _ := path.Split(item.Name)
		keys := append([]string{item.Name, collection + "*"}, item.Aliases...)
		reaches := func(name string) bool { return slices.Contains(keys, name) }
		if !slices.ContainsFunc(subscribed, reaches) {
			continue
		}
		for _, key := range keys {
			answered[key] = true
		}
		versions[item.Name] = item.Version
		if held[item.Name] != item.Version || slices.ContainsFunc(asked, reaches) {
			response.Resources = append(response.Resources, item)
		}
	}
	for name := range held {
		if !exists[name] {
			response.RemovedResources = append(response.RemovedResources, name)
		}
	}
	for _, name := range asked {
		switch {
		case answered[name] || name == "*":
		case typeURL == resource.VirtualHostType:
			response.Resources = append(response.Resources, &discovery.Resource{Name: name, Aliases: []string{name}})
		case strings.HasSuffix(name, "/*"):
			response.RemovedResources = append(response.RemovedResources, name)
		}
	}
	if len(response.Resources)+len(response.RemovedResources) == 0 {
		return false
	}
	watch.responses <- &cache.DeltaPassthroughResponse{
		DeltaRequest:           watch.request,
		NextVersionMap:         versions,
		DeltaDiscoveryResponse: response,
	}
	return true
}
