// Short names for the policies' decoders, which the main path does not load.
import { envoy, type google, xds } from '../../wire/generated/policies';

const all = envoy.extensions.load_balancing_policies;

export const { LeastRequest } = all.least_request.v3;
export const { Maglev } = all.maglev.v3;
export const { PickFirst } = all.pick_first.v3;
export const { Random } = all.random.v3;
export const { RandomSubsetting } = all.random_subsetting.v3;
export const { RingHash } = all.ring_hash.v3;
export const { RoundRobin } = all.round_robin.v3;
export const { WrrLocality } = all.wrr_locality.v3;
export const { TypedStruct } = xds.type.v3;

export type Struct = google.protobuf.Struct;
export type Value = google.protobuf.Value;
