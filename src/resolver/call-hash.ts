import type { Metadata } from '@grpc/grpc-js';
import type { Filter } from '../filters/filter';
import { loadXxhash } from '../lb/policies/xxhash';
import { hashRequest } from '../lb/request-hash';
import type { HttpHashPolicy } from '../resources/model/http';
import type { RoutedCall } from './call';
import { MetadataHeaders } from './metadata-headers';

/** Stands for this process, whose calls all come from one address. */
const SELF = String(Math.random());

/** A call's hash by policies that gRPC itself lacks. `madeCookie` gets each cookie that is made up. */
export function hashCall(
  policies: readonly HttpHashPolicy[],
  call: RoutedCall,
  madeCookie: (header: string) => void,
): bigint | undefined {
  const request = {
    // Any other repeated header is joined, as gRFC A42 says, whatever else the route hashes.
    headers: {
      all: (name: string) =>
        name === 'cookie' ? new MetadataHeaders(call.metadata).all(name) : [],
    },
    channelId: call.channelId,
    header: (name: string) => call.header(name),
    queryParameter: () => undefined,
  };
  return hashRequest(policies, request, SELF, madeCookie);
}

/** Runs after the route's own filters. */
export function hashFilter(policies: readonly HttpHashPolicy[], call: RoutedCall): Filter {
  return {
    async onRequest() {
      await loadXxhash();
      call.hash = call.hashBy(policies);
      return undefined;
    },
  };
}

export function setCookie(response: Metadata, cookie: string): void {
  new MetadataHeaders(response).add('set-cookie', cookie);
}
