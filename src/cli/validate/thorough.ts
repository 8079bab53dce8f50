import { type Contained, FieldError, Validation } from '../../resources/validation';
import { messageOf } from '../../util/errors';

/** A client stops at a resource's first fault. This goes on wherever the rest still makes sense. */
export class ThoroughValidation extends Validation {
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
