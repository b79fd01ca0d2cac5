# Writes varying.json. Run from this folder: Rscript write_varying.R
library(survival)
library(mgcv)
library(jsonlite)

splines_in <- function(u, size, ends) {
  splines::splineDesign(ends[1] + diff(ends) * (-3:size) / (size - 3), u, ord = 4, outer.ok = TRUE)
}
tight <- coxph.control(eps = 1e-13, toler.chol = 1e-14, iter.max = 100)
veteran$w <- 1 + seq_len(nrow(veteran)) %% 4 / 2
veteran$family <- seq_len(nrow(veteran)) %/% 3

# `formula` is jaxcox's; R's has tt() for each tv().
by_tt <- function(table, formula, own, size, scale, ties = "efron", weighted = FALSE) {
  data <- get(table)
  outcome <- eval(as.formula(own)[[2]], data)
  times <- sort(unique(outcome[outcome[, ncol(outcome)] == 1, ncol(outcome) - 1]))
  g <- switch(scale, log = log, identity = identity, rank = function(t) match(t, times))
  data$w <- if (weighted) data$w else 1
  fit <- coxph(
    as.formula(own), data, ties = ties, weights = w, control = tight,
    tt = function(x, t, ...) x * splines_in(g(t), size, range(g(times)))
  )
  list(
    table = table, formula = formula, ties = ties, weighted = weighted, coef = unname(coef(fit)),
    se = unname(sqrt(diag(vcov(fit)))), loglik = fit$loglik
  )
}

by_steps <- function() {
  rows <- survSplit(Surv(time, status) ~ ., veteran, cut = c(90, 180), episode = "band")
  rows$by_band <- rows$karno * outer(rows$band, 1:3, "==")
  fit <- coxph(Surv(tstart, time, status) ~ trt + by_band, rows, control = tight, model = TRUE)
  path <- data.frame(tstart = c(0, 90, 180), time = c(90, 180, 999), status = 0, trt = 1, id = 1)
  path$by_band <- 60 * diag(3)
  curve <- summary(survfit(fit, path, id = id), times = c(30, 90, 150, 400))
  list(
    coef = unname(coef(fit)), se = unname(sqrt(diag(vcov(fit)))), loglik = fit$loglik,
    times = curve$time, survival = curve$surv, survival_se = curve$std.err
  )
}

# Breslow's likelihood is Poisson's, with a row for each event time and subject at risk.
times <- sort(unique(veteran$time[veteran$status == 1]))
long <- do.call(rbind, lapply(seq_along(times), function(k) {
  transform(veteran[veteran$time >= times[k], ], k = k, y = status * (time == times[k]))
}))
by_reml <- function(formula, fixed, A, B, order) {
  penalty <- function(x) list(crossprod(diff(diag(ncol(x)), differences = order)))
  fit <- gam(
    as.formula(paste("y ~ 0 + factor(k) +", fixed, "+ A + B")), poisson, c(long, list(A = A, B = B)),
    paraPen = list(A = penalty(A), B = penalty(B)), method = "REML",
    control = gam.control(epsilon = 1e-11, newton = list(conv.tol = 1e-10))
  )
  own <- -seq_along(times)
  block <- function(name) startsWith(names(coef(fit)), name)
  list(
    formula = formula, coef = unname(coef(fit)[own]), se = unname(sqrt(diag(fit$Vp))[own]),
    smoothing = unname(fit$sp), edf = c(sum(fit$edf[block("A")]), sum(fit$edf[block("B")]))
  )
}
in_time <- splines_in(log(times), 10, log(range(times)))[long$k, ]

# mgcv's own Cox family, with P-splines on the same knots.
by_smooth <- function() {
  data <- na.omit(pbc[c("time", "status", "age", "bili", "protime")])
  knots <- lapply(data[c("bili", "protime")], function(x) min(x) + diff(range(x)) * (-3:12) / 9)
  fit <- gam(
    time ~ age + s(bili, bs = "ps", k = 12) + s(protime, bs = "ps", k = 12), cox.ph(), data,
    weights = status == 2, knots = knots, control = gam.control(newton = list(conv.tol = 1e-10))
  )
  new <- data.frame(age = 50, bili = c(0.5, 2, 10, 25), protime = c(9.5, 11, 13, 17))
  terms <- predict(fit, new, type = "terms", se.fit = TRUE)
  list(
    new = as.list(new), age = unname(coef(fit)[1]), edf = unname(summary(fit)$edf),
    effects = unname(t(terms$fit[, -1])), se = unname(t(terms$se.fit[, -1]))
  )
}

cases <- list(
  tt = list(
    log = by_tt(
      "veteran", "Surv(time, status) ~ trt + age + tv(karno, df=6, time='log', smooth=0)",
      "Surv(time, status) ~ trt + age + tt(karno)", 6, "log"
    ),
    breslow = by_tt(
      "veteran",
      "Surv(time, status) ~ tv(trt, df=5, smooth=0) + tv(karno, df=5, smooth=0) + strata(celltype) + offset(age / 50)",
      "Surv(time, status) ~ tt(trt) + tt(karno) + strata(celltype) + offset(age / 50)", 5, "rank", "breslow"
    ),
    robust = by_tt(
      "veteran", "Surv(time, status) ~ trt + tv(karno, df=7, smooth=0) + cluster(family)",
      "Surv(time, status) ~ trt + tt(karno) + cluster(family)", 7, "rank", weighted = TRUE
    ),
    heart = by_tt(
      "heart", "Surv(start, stop, event) ~ surgery + tv(age, df=4, time='identity', smooth=0)",
      "Surv(start, stop, event) ~ surgery + tt(age)", 4, "identity"
    )
  ),
  steps = by_steps(),
  reml = by_reml(
    "Surv(time, status) ~ age + tv(trt, time='log', order=1) + tv(karno, time='log', order=1)",
    "age", long$trt * in_time, long$karno * in_time, 1
  ),
  smooth = by_smooth()
)
source <- paste("survival", packageVersion("survival"), "and mgcv", packageVersion("mgcv"))
write_json(list(source = source, cases = cases), "varying.json", digits = 12, auto_unbox = TRUE, pretty = TRUE)
