// Runs users' policies. Nothing that they throw, return or change may reach the engine.
import { isPromise } from 'node:util/types';
import type { PolicyConfig } from '../../resources/model/clusters';
import { NONE, type Validation } from '../../resources/validation';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { reasonOf, synchronous } from '../../util/user-code';
import { xds } from '../../wire/generated/policies';
import { typeNameOf } from '../../wire/scalars';
import { fromStruct } from '../../wire/struct';
import type { Host } from '../host';
import type { PickRequest, Policy, PolicyContext } from '../policy';
import { parseGrpcJsPolicy } from './grpc-js';
import { type CustomPolicy, type PolicyEndpoint, registered } from './index';

type Json = Record<string, unknown>;

/** Reads a TypedStruct. Gives only the name if no such policy is registered or in grpc-js. */
export function parseCustom(bytes: Uint8Array, check: Validation): PolicyConfig | string {
  check.noteUnrepeatable();
  const { typeUrl, value } = check.decode(xds.type.v3.TypedStruct, bytes);
  const name = typeNameOf(typeUrl);
  const settings = value ? fromStruct(value) : {};
  if (!registered.has(name)) {
    return check.within('value', () => parseGrpcJsPolicy(name, settings, check)) ?? name;
  }
  try {
    configFor(name, settings);
  } catch (error) {
    check.reject('value', `was refused by policy ${quote(name)}: ${reasonOf(error)}`);
  }
  // The JSON is kept, because what `parse` makes of it may not be plain data.
  return { name, byLocality: false, settings };
}

export function createCustom(name: string, settings: unknown, { log }: PolicyContext): Policy {
  const failure = (method: string, cause: unknown): XdsError => {
    const problem = `Policy ${quote(name)} failed in ${method}(): ${reasonOf(cause)}`;
    return new XdsError('POLICY_FAILED', problem, { cause });
  };
  let custom: CustomPolicy;
  let listens: boolean;
  try {
    const made = synchronous(registered.get(name)?.create(configFor(name, settings as Json)));
    if (typeof made?.pick !== 'function') throw new Error('it returned no object with a pick()');
    custom = made;
    listens = made.callEnded !== undefined;
  } catch (cause) {
    const error = failure('create', cause);
    return {
      pick() {
        throw error;
      },
    };
  }

  /** There is no call left to fail, so the first such failure is logged. */
  const notify = (method: string, run: () => unknown): void => {
    const warn = (cause: unknown): void =>
      log.warn(failure(method, cause).message, `policy ${name} ${method}`);
    try {
      const result = run();
      if (isPromise(result)) result.catch(warn);
    } catch (cause) {
      warn(cause);
    }
  };

  const views = new WeakMap<Host, PolicyEndpoint>();
  const viewOf = (host: Host): PolicyEndpoint => {
    const view = views.get(host) ?? createView(host);
    views.set(host, view);
    return view;
  };
  let shownFor: readonly Host[] = NONE;
  let shown: readonly PolicyEndpoint[] = NONE;
  let hosts = new Map<PolicyEndpoint, Host>();

  const policy: Policy = {
    pick<H extends Host>(ready: readonly H[], request: PickRequest) {
      if (ready !== shownFor) {
        shownFor = ready;
        hosts = new Map(ready.map(host => [viewOf(host), host]));
        shown = Object.freeze([...hosts.keys()]);
      }
      try {
        const header = (key: string): string | undefined => request.header(key.toLowerCase());
        const host = hosts.get(synchronous(custom.pick(shown, { path: request.path, header })));
        if (!host) throw new Error('it did not return one of the ready endpoints');
        return host as H;
      } catch (cause) {
        throw failure('pick', cause);
      }
    },
    close: () => notify('close', () => custom.close?.()),
  };
  if (listens) {
    policy.callStarted = host => (ok, trailers) =>
      notify('callEnded', () =>
        custom.callEnded?.(viewOf(host), { ok, trailer: key => trailers.get(key)[0] }),
      );
  }
  return policy;
}

function configFor(name: string, json: Json): unknown {
  const definition = registered.get(name);
  const copy = structuredClone(json);
  return definition?.parse ? synchronous(definition.parse(copy)) : copy;
}

function createView(host: Host): PolicyEndpoint {
  return Object.freeze({
    get address() {
      return host.address;
    },
    get weight() {
      return host.weight;
    },
    get locality() {
      const { region, zone, subZone } = host.locality;
      return { region, zone, subZone };
    },
    get activeCalls() {
      return host.activeCalls;
    },
  });
}
