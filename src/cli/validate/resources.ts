import * as library from '../../index';
import type { Delivered } from '../../resources/delivery';
import type { ResourceType } from '../../resources/resource-type';
import { isSameType, wrongType } from '../../resources/type-url';
import type { ValidationContext } from '../../resources/validation';
import { canonicalName } from '../../resources/xdstp';
import { requireResources } from '../../sources/file/format';
import { readEnvelope, readJsonResource } from '../../sources/json-response';
import type { Response } from '../../sources/responses';
import { nameOf } from '../../sources/static/snapshot';
import { kindOf, quote } from '../../util/text';
import type { Lenient } from '../../wire/json';
import { typeNameOf } from '../../wire/scalars';
import { limitationOf, unsupportedIn } from './limitations';
import { plural, type Report } from './report';
import { ThoroughValidation } from './thorough';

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

  constructor(
    private readonly report: Report,
    private readonly context: ValidationContext,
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

    const check = new ThoroughValidation(this.context);
    const value = check.run(
      faults.map(({ path }) => path),
      () => type.decode(body.bytes, check),
    );
    for (const path of check.skipped) report.skip(`${at}.${path}`);
    const problems = new Set([...check.problems, unsupportedIn(type, value) ?? []].flat());
    for (const problem of problems) fail(problem);
    const limitation = faults.length + problems.size === 0 && limitationOf(type, value);
    if (limitation) report.warnings.add(`${subject}${at} ${limitation}`);
    return value;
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
