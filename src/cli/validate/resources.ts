import * as library from '../../index';
import type { Delivered } from '../../resources/delivery';
import { chainsOf } from '../../resources/listener/listener';
import { isForCallers } from '../../resources/listener/socket-listener';
import type { Cluster } from '../../resources/model/clusters';
import type { Listener, Route, RouteConfiguration } from '../../resources/model/routes';
import type { Rules } from '../../resources/profile';
import type { ResourceType } from '../../resources/resource-type';
import { isSameType, wrongType } from '../../resources/type-url';
import {
  ClusterType,
  EndpointsType,
  ListenerType,
  RouteConfigurationType,
  SecretType,
} from '../../resources/types';
import {
  type Contained,
  FieldError,
  Validation,
  type ValidationContext,
} from '../../resources/validation';
import { canonicalName } from '../../resources/xdstp';
import { requireResources } from '../../sources/file/format';
import { readEnvelope, readJsonResource } from '../../sources/json-response';
import type { Response } from '../../sources/responses';
import { nameOf } from '../../sources/snapshot';
import { messageOf } from '../../util/errors';
import { kindOf, listSome, plural, quote } from '../../util/text';
import type { Lenient } from '../../wire/json';
import { typeNameOf } from '../../wire/scalars';
import type { Report } from './report';
import { isGrpcListener, servedLimitations } from './served';

const TYPES = Object.values<unknown>(library).filter(
  (value): value is ResourceType<unknown> =>
    typeof value === 'object' && value !== null && 'typeUrl' in value,
);

interface Leeway {
  readonly mayBeUnnamed?: boolean;
  /** Checks the JSON against the schema, and no more. */
  readonly syntaxOnly?: boolean;
}

/** Checks resources with the encoder and the validators that a client uses. */
export class ResourceChecker {
  private readonly places = new Map<string, string>();

  /** `serverRules` are those for a gRPC server's Listener, where there may be one. */
  constructor(
    private readonly report: Report,
    private readonly context: ValidationContext,
    private readonly serverRules?: Rules,
  ) {}

  checkDocument(document: unknown): void {
    const { report } = this;
    requireResources(document);
    const { response, items } = readEnvelope(document, {
      onSkipped: (path, suggestion) => report.unknown(path, suggestion),
      onError: error => report.errors.add(error.message),
    });
    items.forEach((item, index) => this.checkJson(`resources[${index}]`, item));
    this.finish(response, items.length);
  }

  checkBinary(response: Response): void {
    let count = 0;
    for (const item of response.resources) this.check(`resources[${count++}]`, item, [], {});
    this.finish(response, count);
  }

  /** Returns what could be made of the resource. */
  checkJson(at: string, json: unknown, leeway: Leeway = {}): unknown {
    const faults: { path: string; message: string }[] = [];
    const lenient: Lenient = {
      onSkipped: (path, suggestion) => this.report.unknown(`${at}.${path}`, suggestion),
      onError: error => faults.push(error),
    };
    return this.check(at, readJsonResource(json, '', lenient), faults, leeway);
  }

  private check(
    at: string,
    item: Delivered | Error,
    faults: readonly { path: string; message: string }[],
    { mayBeUnnamed, syntaxOnly }: Leeway,
  ): unknown {
    const { report } = this;
    const resource = item instanceof Error ? undefined : item;
    const name = resource ? nameOf(resource) : '';
    const typeName = typeNameOf(resource?.body?.typeUrl ?? '');
    const label = kindOf(typeName) || 'resource';
    const subject = name ? `${label} ${quote(name)}: ` : '';
    const fail = (problem: string): undefined => {
      const rest = problem.startsWith('it ') ? problem.slice(2) : `.${problem}`;
      report.errors.add(`${subject}${at}${rest}`);
    };
    for (const { message } of faults) fail(message);
    if (item instanceof Error) return fail(item.message);
    if (item.invalid) return fail(item.invalid.message);
    const { body, ttlMs = 0 } = item;
    if (!body) return fail('resource is required');
    const type = TYPES.find(({ typeUrl }) => isSameType(typeUrl, body.typeUrl));
    if (!type)
      return fail(`it ${wrongType(body.typeUrl, 'which is not a supported type of resource')}`);
    if (ttlMs < 0) fail('ttl is negative');

    const key = `${typeName} ${canonicalName(name)}`;
    const earlier = this.places.get(key);
    if (!name && !mayBeUnnamed && faults.length === 0) fail('it has no name');
    else if (name && earlier) fail(`it has the same name as ${earlier}`);
    else this.places.set(key, at);
    if (syntaxOnly) return undefined;

    const check = new ThoroughValidation(this.contextFor(type, name, body.bytes));
    const value = check.run(
      faults.map(({ path }) => path),
      () => type.decode(body.bytes, check),
    );
    for (const path of check.skipped) report.skip(`${at}.${path}`);
    const problems = new Set([...check.problems, unsupportedIn(type, value) ?? []].flat());
    const socket = type === ListenerType ? (value as Listener | undefined)?.socket : undefined;
    // What only a target or a gateway lacks is no fault in a chain that a port can serve.
    for (const { served, targetProblem = '' } of socket ? chainsOf(socket) : []) {
      if (served) problems.delete(targetProblem);
    }
    for (const problem of problems) fail(problem);
    if (faults.length + problems.size > 0) return value;
    const limitations = [
      !(socket && isForCallers(socket)) && limitationOf(type, value),
      ...(socket ? servedLimitations(value as Listener, socket) : []),
    ];
    for (const text of limitations) if (text) report.warnings.add(`${subject}${at} ${text}`);
    return value;
  }

  /** A client knows a gRPC server's Listener by its bootstrap's template, which we may not have. */
  private contextFor(
    type: ResourceType<unknown>,
    name: string,
    bytes: Uint8Array,
  ): ValidationContext {
    const { context, serverRules: rules } = this;
    if (!rules || type !== ListenerType || !isGrpcListener(name, bytes, context)) return context;
    return { ...context, rules, serverListenerTemplate: context.serverListenerTemplate ?? name };
  }

  private finish({ typeUrl }: Response, count: number): void {
    this.report.content = plural(count, 'resource');
    if (
      typeUrl &&
      ![...this.places.keys()].every(key => key.startsWith(`${typeNameOf(typeUrl)} `))
    ) {
      this.report.warnings.add(
        `type_url is ${quote(typeUrl)}, but some resources have another type`,
      );
    }
  }
}

/** A client stops at a resource's first fault. This goes on wherever the rest still makes sense. */
class ThoroughValidation extends Validation {
  readonly problems: string[] = [];
  /** The paths that hold a fault somewhere below them. */
  private readonly spoilt = new Set<string>();

  /** `alreadyFaulty` are the paths of fields that were left out for being unreadable. */
  run<T>(alreadyFaulty: readonly string[], read: () => T): T | undefined {
    for (const path of alreadyFaulty) this.spoil(path);
    try {
      return read();
    } catch (error) {
      // A validator may stumble over a list that has lost its faulty items.
      if (error instanceof FieldError || this.spoilt.size === 0) this.note(error);
      return undefined;
    }
  }

  override each<M, T>(
    field: string,
    items: readonly M[],
    read: (item: M, index: number) => T,
  ): readonly T[] {
    return super
      .each(field, items, (item, index) => this.attempt(() => read(item, index)))
      .flatMap(result => result);
  }

  /** A client would accept the resource, and fail whatever needs this part of it. */
  override contain<T>(read: () => T): Contained<T> {
    const result = super.contain(read);
    if (result.problem) this.note(new FieldError(result.problem));
    return result;
  }

  /** What has been noted as a problem is not listed among the skipped settings too. */
  override noteFailure(problem: string, failing?: string): void {
    if (this.rules.validatesProxySettings) this.note(new FieldError(problem));
    else if (!this.problems.includes(problem)) super.noteFailure(problem, failing);
  }

  protected override step(run: () => void): void {
    this.attempt(run);
  }

  private attempt<T>(read: () => T): T[] {
    try {
      return [read()];
    } catch (error) {
      if (!(error instanceof FieldError) || this.isContained(error)) throw error;
      this.note(error);
      return [];
    }
  }

  /** A complaint about what holds a known fault is most likely its echo. */
  private note(error: unknown): void {
    const problem = messageOf(error);
    const [path = ''] = problem.split(' ', 1);
    if (!this.spoilt.has(path)) this.problems.push(problem);
    this.spoil(path);
  }

  private spoil(path: string): void {
    this.spoilt.add('it').add(path);
    for (const { index } of path.matchAll(/[.[]/g)) this.spoilt.add(path.slice(0, index));
  }
}

// What a client accepts, and yet cannot serve calls with.

const ACTION_FIELDS = {
  redirect: 'redirect',
  directResponse: 'direct_response',
  nonForwarding: 'non_forwarding_action',
};

function configurationIn(
  type: ResourceType<unknown>,
  value: unknown,
): RouteConfiguration | undefined {
  if (type === RouteConfigurationType) return value as RouteConfiguration | undefined;
  const { http, socket } = (type === ListenerType && (value as Listener | undefined)) || {};
  // To a served port, every cluster is the application.
  const routes = socket && isForCallers(socket) ? undefined : http?.routes;
  return typeof routes === 'object' ? routes : undefined;
}

/** The routes that a validated resource holds itself. */
export function routesIn(type: ResourceType<unknown>, value: unknown): Route[] {
  return configurationIn(type, value)?.virtualHosts.flatMap(host => host.routes) ?? [];
}

/** The setting that we lack, if that fails every request that needs the resource. */
function unsupportedIn(type: ResourceType<unknown>, value: unknown): string | undefined {
  const whole = type === SecretType ? (value as { trust?: unknown } | undefined)?.trust : value;
  const isLeaf = type === ClusterType || type === EndpointsType || type === SecretType;
  return isLeaf ? (whole as Partial<Cluster> | undefined)?.unsupported : undefined;
}

/** Completes a sentence about the resource. */
function limitationOf(type: ResourceType<unknown>, value: unknown): string | undefined {
  const unusable = type === ListenerType && (value as Listener | undefined)?.unusable;
  const role = (value as Listener | undefined)?.tcp ? "a gateway's" : 'a target';
  if (unusable) return `cannot be ${role}: it ${unusable}`;
  const cluster = type === ClusterType ? (value as Cluster | undefined) : undefined;
  if (cluster?.http?.problem) return `takes no HTTP request: ${cluster.http.problem}`;
  const routes = routesIn(type, value);
  // Routes that forward nothing, and serve something, are a server's.
  const isServers = routes.every(({ action }) => action.kind !== 'forward');
  const fields = routes.flatMap(({ action }) => {
    if (action.kind === 'forward') return action.clusterHeader ? 'cluster_header' : [];
    if (action.kind === 'nonForwarding' && isServers && type !== ListenerType) return [];
    return action.kind === 'unsupported' ? [] : ACTION_FIELDS[action.kind];
  });
  const configuration = configurationIn(type, value);
  const weighted = routes.flatMap(({ action }) =>
    action.kind === 'forward' ? action.clusters : [],
  );
  const levels = [configuration, ...(configuration?.virtualHosts ?? []), ...routes, ...weighted];
  const problems = [
    ...routes.flatMap(({ action }) => (action.kind === 'unsupported' ? action.problem : [])),
    ...levels.flatMap(level => level?.http?.problem ?? []),
  ];
  const some = (texts: string[]): string => listSome([...new Set(texts)], String);
  const limitations = [
    fields.length > 0 && `has routes with ${some(fields)}, so gRPC calls that match them fail`,
    problems.length > 0 && `has routes that fail requests, since ${some(problems)}`,
  ];
  return limitations.filter(Boolean).join(', and ') || undefined;
}
