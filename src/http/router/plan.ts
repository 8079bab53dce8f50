// RENAME: http/targets is to stop naming this.
export type TablePlans = never;
